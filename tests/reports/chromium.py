"""Just enough of the DevTools protocol, over a pair of pipes, to use a page as a person would."""

import base64
import json
import os
import select
import subprocess

PATIENCE_SECONDS = 120


class Chromium:
    def __init__(self, program, profile):
        commands, self.sender = os.pipe()
        self.receiver, replies = os.pipe()
        # Chromium talks on descriptors 3 and 4. Its sandbox does not start in most containers.
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--hide-scrollbars"]
        options += [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program, *options]
            + ["--remote-debugging-pipe", f"--user-data-dir={profile}"],
            stdin=commands,
            stdout=replies,
            stderr=subprocess.DEVNULL,
        )
        os.close(commands)
        os.close(replies)
        self.unread, self.calls, self.session, self.events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self.session = {}
        self.send("Browser.close", {})
        self.process.wait(PATIENCE_SECONDS)
        os.close(self.sender)
        os.close(self.receiver)

    def send(self, method, parameters):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": parameters, **self.session}
        os.write(self.sender, json.dumps(message).encode() + b"\0")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.receiver], [], [], PATIENCE_SECONDS)[0], "Chromium does not answer"
            more = os.read(self.receiver, 1 << 20)
            assert more, "Chromium has ended"
            self.unread += more
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **parameters):
        self.send(method, parameters)
        while (message := self.receive()).get("id") != self.calls:
            pass
        assert "error" not in message, message
        return message["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1400, height=900, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.set_scheme(scheme)
        self.events.clear()
        # The query makes it a new load, also of the page that is open.
        self.call("Page.navigate", url=f"{path.resolve().as_uri()}?{self.calls}")
        while not self.seen("Page.loadEventFired"):
            self.receive()
        self.settle()

    def set_scheme(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def settle(self):
        self.value("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)")

    def mouse(self, action, selector, across=0.5, down=0.5):
        """`action` is Pressed, Moved or Released, at a share of the element's width and height."""
        found = f"document.querySelector({json.dumps(selector)})"
        self.value(f"{found}.scrollIntoView({{block: 'nearest'}})")
        box = self.value(f"{found}.getBoundingClientRect().toJSON()")
        x, y = box["x"] + across * box["width"], box["y"] + down * box["height"]
        self.call("Input.dispatchMouseEvent", type=f"mouse{action}", x=x, y=y, button="left", clickCount=1)
        self.settle()

    def click(self, selector):
        self.mouse("Pressed", selector)
        self.mouse("Released", selector)

    def complaints(self):
        """Exceptions, console errors, dialogs, and requests for anything but the page itself."""
        kinds = ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
        return [event for kind in kinds for event in self.seen(kind)] + self.seen("Network.requestWillBeSent")[1:]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
