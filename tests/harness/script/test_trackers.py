"""Nothing is uploaded to a tracker or a hub, with the real clients, and the script goes on."""

import http.server
import threading

import pytest

pytestmark = pytest.mark.full

LOOP = """
    import os
    SERVER = os.environ["SERVER"]
    def log(loss): pass
    def finish(): pass
    exec(sys.argv[1])
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(draw()[0]).square().mean()
        loss.backward()
        optimizer.step()
        log(loss.item())
    finish()
"""
CLIENTS = {
    "mlflow": """
os.environ["MLFLOW_TRACKING_URI"] = SERVER
import mlflow
mlflow.set_tracking_uri(SERVER)
mlflow.set_experiment("a")
mlflow.MlflowClient(SERVER).create_experiment("b")
mlflow.start_run()
log, finish = lambda loss: mlflow.log_metric("loss", loss), mlflow.end_run
""",
    "wandb": """
import wandb
wandb.login(key="0" * 40, host=SERVER)
run = wandb.init(mode="online", settings=wandb.Settings(base_url=SERVER))
log, finish = lambda loss: run.log({"loss": loss}), run.finish
""",
    "swanlab": """
import swanlab
swanlab.login(api_key="0" * 21, host=SERVER)
swanlab.init(project="a", mode="online")
log, finish = lambda loss: swanlab.log({"loss": loss}), swanlab.finish
""",
    "trackio": """
import trackio
trackio.init("a", space_id="me/space", webhook_url=SERVER)
log, finish = lambda loss: trackio.log({"loss": loss}), trackio.finish
""",
    "hub": """
import huggingface_hub as hub, transformers
small = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1))
def finish():
    repository = hub.create_repo("model", exist_ok=True).repo_id
    hub.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=repository, run_as_future=True).result().commit_url
    hub.HfApi().delete_file("a", repository)
    hub.create_tag(repository, tag="v1")
    small.push_to_hub(repository)
""",
    "trainer": """
import transformers
small = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(8, (16, 4))]
options = transformers.TrainingArguments("out", 4, save_strategy="epoch", push_to_hub=True, hub_model_id="me/model")
transformers.Trainer(small, options, train_dataset=rows).train()
sys.exit()
""",
}


@pytest.fixture
def server():
    """Takes the place of every service, and notes what it is asked."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            asked.append(self.raw_requestline)
            return super().parse_request()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{service.server_port}", asked
        service.shutdown()


@pytest.mark.parametrize("client", CLIENTS)
def test_the_server_hears_nothing(misstep, frameworks_python, script, server, client):
    address, asked = server
    variables = dict.fromkeys(
        ("SERVER", "HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), address
    )
    done = misstep("test", "--case", "clean", "--", frameworks_python, script(LOOP), CLIENTS[client], env=variables)
    assert (done.code, done.only["cut"], asked) == (0, False, []), done.out
    assert {path.name for path in misstep.folder.iterdir()} == {"train.py", "report.json"}
