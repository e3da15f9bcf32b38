"""Under the file shadow a program sees what it would see without it, and the real files stay as they were."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_it_needs_only_the_c_library(file_shadow):
    needed = subprocess.run(["ldd", file_shadow.library], check=True, capture_output=True, text=True).stdout
    assert {"libc"} <= set(re.findall(r"(\S+)\.so\S* =>", needed)) <= {"libc", "libdl"}


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(file_shadow, seed):
    calls = Path(__file__).with_name("random_file_calls.py")
    file_shadow.same_as_unshadowed([sys.executable, calls, str(seed)], [sys.executable, calls, str(seed + 100)])


def test_saving_and_pruning_checkpoints(file_shadow):
    file_shadow.same_as_unshadowed("""
        import glob, logging.handlers, os, pathlib, shutil, sqlite3, tempfile
        log = logging.getLogger()
        log.addHandler(logging.handlers.RotatingFileHandler("train.log", maxBytes=40, backupCount=2))
        runs = pathlib.Path("runs")
        (runs / "step-1/model.pt").open("a").write("more")
        print([path.name for path in sorted(runs.glob("step-*"), key=os.path.getmtime)])
        for step in range(3, 7):
            draft = tempfile.mkdtemp(dir=runs)
            pathlib.Path(draft, "model.pt").write_text(f"step {step}")
            os.replace(draft, runs / f"step-{step}")
            (runs / "next").symlink_to(f"step-{step}")
            (runs / "next").replace(runs / "latest")
            shutil.copy(runs / "latest/model.pt", "best.pt")
            shutil.rmtree(sorted(glob.glob("runs/step-*"))[0])
            log.error("saved step %d", step)
            print(sorted(glob.glob("**/*.pt", recursive=True)), (runs / "latest").resolve())
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile(dir=folder) as unnamed:
            unnamed.write(b"x")
            shutil.move("deep", folder)
        shutil.copytree("outside", "déjà vu/copy")
        open("dangling", "w").write("through a link")
        descriptor = os.open("déjà vu/notes", os.O_RDONLY)
        os.fchmod(descriptor, 0o600)
        os.utime(descriptor, (7, 7))
        for journal in ("delete", "wal"):
            database = sqlite3.connect("outside/study.db")
            database.execute(f"pragma journal_mode={journal}")
            database.executescript("create table if not exists t(x); insert into t values(1)")
            print(database.execute("select count(*) from t").fetchall())
            database.close()
    """)


def test_shell_commands(file_shadow):
    file_shadow.same_as_unshadowed(
        [
            "bash",
            "-euc",
            """
        echo more >> train.log; echo new > outside/new; sed -i s/old/edited/ best.pt
        cp -a runs backup; mv runs/step-1 outside/; ln -sfn step-3 runs/latest; mkdir -p runs/step-3/a/b
        (cd runs/latest; touch here; pwd; /bin/pwd -P; ls ..; realpath here)
        mv deep moved; find moved | sort; cp -r moved again; rm -rf moved
        chmod -R go-rx again; tar cf ../tmp/t.tar backup; rm -r backup; tar xf ../tmp/t.tar; rm ../tmp/t.tar
        printf '#!/bin/sh\\necho ran > ran\\n' > tool; chmod +x tool; ./tool; cat ran
        name=$(mktemp); rm "$name"; mkfifo pipe; echo piped > pipe & cat pipe; wait
        echo > /dev/null; ls -AF . runs; echo *
    """,
        ]
    )


def test_children_with_an_environment_of_their_own(file_shadow):
    file_shadow.same_as_unshadowed("""
        import os, subprocess
        os.mkdir("new")
        subprocess.run(["/bin/sh", "-c", "echo a > ../train.log; /bin/rm -r ../runs"], env={}, cwd="new", check=True)
        redirect = (os.POSIX_SPAWN_OPEN, 1, "best.pt", os.O_WRONLY | os.O_TRUNC, 0)
        os.waitpid(os.posix_spawn("/bin/rm", ["rm", "-v", "outside"], {}, file_actions=[redirect]), 0)
        os.system("rmdir empty")
    """)


def test_the_libraries_that_save_models(file_shadow):
    file_shadow.same_as_unshadowed("""
        import numpy, os, safetensors.torch, torch
        weights = {"w": torch.arange(4.0)}
        torch.save(weights, "runs/latest/model.pt")
        print(torch.load("runs/step-2/model.pt"), torch.load("runs/step-2/model.pt", mmap=True))
        for name in ("train.log", "outside/model.safetensors"):
            safetensors.torch.save_file(weights, name)
            print(safetensors.torch.load_file(name))
        numpy.save("empty/a.npy", numpy.arange(3))
        numpy.load("empty/a.npy", mmap_mode="r+")[0] = 9
        print(numpy.load("empty/a.npy"))
        print(list(torch.utils.data.DataLoader(torch.arange(8), batch_size=4, num_workers=1, timeout=60)))
        os.remove("runs/step-2/model.pt")
    """)


def test_workers_that_share_tensors_through_files(file_shadow):
    file_shadow.same_as_unshadowed("""
        import torch
        torch.multiprocessing.set_sharing_strategy("file_system")
        print(list(torch.utils.data.DataLoader(torch.arange(8), batch_size=4, num_workers=1, timeout=60)))
    """)


@pytest.mark.full
def test_a_model_and_its_tokenizer(file_shadow, frameworks_python):
    said = file_shadow.run(
        [
            frameworks_python,
            "-c",
            """if True:
        import tokenizers, transformers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
        words.save("best.pt")
        transformers.PreTrainedTokenizerFast(tokenizer_file="outside/best.pt").save_pretrained("runs/latest")
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=2)
        transformers.GPT2LMHeadModel(config).save_pretrained("runs/latest")
        width = transformers.AutoModelForCausalLM.from_pretrained("runs/step-2").config.n_embd
        print("read back", width, transformers.AutoTokenizer.from_pretrained("runs/step-2").encode("b"))
    """,
        ]
    )
    assert "read back 8 [1]" in said


def test_a_socket_keeps_its_name_however_long_the_shadows_is(file_shadow):
    said = file_shadow.run(
        """
        import multiprocessing.connection as connection, os
        with connection.Listener("outside/socket") as listener:
            connection.Client(listener.address).send("hello")
            print(listener.address, listener.accept().recv(), sorted(os.listdir("outside")))
    """,
        MISSTEP_SHADOW=file_shadow.folder / ("long" * 30),
    )
    assert said == "outside/socket hello ['best.pt', 'socket']\n"


def test_a_library_that_the_script_builds_can_be_loaded(file_shadow):
    compiler = shutil.which("gcc") or shutil.which("g++")
    said = file_shadow.run(f"""
        import ctypes, os, subprocess
        open("answer.c", "w").write("int answer(void) {{ return 42; }}")
        subprocess.run([{compiler!r}, "-x", "c", "-shared", "-fPIC", "answer.c", "-o", "empty/answer.so"], check=True)
        print(ctypes.CDLL(os.path.abspath("empty/answer.so")).answer())
    """)
    assert said == "42\n"


def test_ranks_share_a_shadow(file_shadow):
    said = file_shadow.run("""
        import multiprocessing, os, shutil
        def rank(number):
            for step in range(60):
                os.makedirs(f"deep/a/b/c/{step}", exist_ok=True)
                with open("runs/step-1/model.pt", "a") as file:
                    file.write(f"{number} {step}\\n")
                open(f"outside/{number}.tmp", "w").close()
                os.replace(f"outside/{number}.tmp", f"deep/a/b/c/{step}/{number}")
                assert "leaf" in os.listdir("deep/a/b/c/d/e/f") and os.path.exists("outside/best.pt")
                shutil.rmtree("runs/step-2", ignore_errors=True)
        multiprocessing.get_context("fork").Pool(4).map(rank, range(4), 1)
        print(len(open("runs/step-1/model.pt").readlines()), sum(len(files) for _, _, files in os.walk("deep")))
        print(sorted(os.listdir("runs")))
    """)
    assert said == "241 241\n['latest', 'step-1']\n"


def test_the_variables_are_read_afresh(file_shadow):
    free = file_shadow.folder / "free"
    free.mkdir()
    (free / "log").symlink_to(file_shadow.home / "project/train.log")
    said = file_shadow.run(f"""
        import os
        os.chdir("runs")
        os.remove("latest")
        os.putenv("MISSTEP_SHADOW", "{file_shadow.folder}/second")
        print(os.path.exists("latest"))
        open("{free}/hidden", "w").close()
        os.putenv("MISSTEP_UNGUARDED", "/nowhere:{free}/")
        open("{free}/kept", "w").close()
        open("{free}-not", "w").close()
        open("{free}/log", "w").close()
        os.replace("step-1/model.pt", "{free}/moved")
        os.unsetenv("MISSTEP_SHADOW")
        os.mkdir("{file_shadow.folder}/draft")
        os.rename("{file_shadow.folder}/draft", "{file_shadow.folder}/unguarded")
    """)
    assert said == "True\n"
    assert {path.name for path in free.iterdir()} == {"kept", "log", "moved"}
    assert (free / "moved").read_text() == "old project/runs/step-1/model.pt\n"
    assert {path.name for path in file_shadow.folder.iterdir()} == {"free", "shadowed", "shadow", "second", "unguarded"}


def test_a_shadow_that_cannot_be_made_refuses_changes(file_shadow):
    said = file_shadow.run(
        """
        try:
            open("train.log", "w")
        except OSError:
            print("refused", open("train.log").read())
    """,
        MISSTEP_SHADOW=file_shadow.folder / "no/such/folder",
    )
    assert said.startswith("refused old")
