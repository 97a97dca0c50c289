import io
import weakref

import pytest
import torch
import transformers

from mlm_pretrain.cli import main
from mlm_pretrain.config.serving import Loading
from mlm_pretrain.serving import out_of_memory, source
from tests.gpus import fill_the_gpu, fill_the_machine, raising
from tests.serving.servers import question, serving
from tests.support import wait_until

GPT2 = transformers.GPT2LMHeadModel
UNMAPPABLE = raising(RuntimeError("unable to mmap 9 bytes from file <model.safetensors>: Cannot allocate memory (12)"))


@pytest.mark.parametrize(
    ("method", "fault", "place"),
    [("to", fill_the_gpu, "GPU"), ("forward", fill_the_machine, "machine"), ("from_pretrained", UNMAPPABLE, "machine")],
)
def test_a_model_that_does_not_fit_is_not_called_broken(causal, monkeypatch, method, fault, place):
    monkeypatch.setattr(GPT2, method, fault)
    with pytest.raises(out_of_memory.OutOfMemory, match=f"^The {place} ran out of memory while loading .* --device"):
        source.Source(str(causal), Loading(device="cpu"))


def test_a_checkpoint_with_no_room_leaves_the_old_one_until_the_next(run, monkeypatch, capsys):
    run.publish(1)
    with serving(run.path) as client:
        with monkeypatch.context() as patch:
            patch.setattr(GPT2, "to", fill_the_gpu)
            run.publish(2)
            log = wait_until(lambda: "Still serving" in (text := capsys.readouterr().err) and text, "the warning")
        assert "GPU ran out of memory while loading" in log and "room for two models" in log
        assert client.ask(">") == "step 1"
        run.publish(3)
        wait_until(lambda: client.health()["step"] == 3)


def test_a_request_is_told_and_the_next_is_served(causal_server, masked_server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.LayerNorm, "forward", fill_the_gpu)
        continued, filled = causal_server.yuan(json=question("a")), masked_server.fill("w7 [MASK]")
    assert continued["errCode"] == 2 and continued["exceptionMsg"].startswith("The GPU ran out of memory")
    assert filled.status_code == 503 and filled.json()["error"].startswith("The GPU ran out of memory")
    assert causal_server.ask("a") and masked_server.fill("w7 [MASK]").ok


def test_the_console_goes_on_to_the_next_line(causal, monkeypatch, capsys):
    monkeypatch.setattr(GPT2, "generate", fill_the_gpu)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    assert main(["chat", "-p", str(causal), "--device", "cpu"]) == 2
    assert capsys.readouterr().err.count("error: The GPU ran out of memory while generating") == 2


def test_what_the_failed_work_took_is_freed_while_its_error_lives():
    taken = []

    def work():
        tensor = torch.ones(1)
        taken.append(weakref.ref(tensor))
        fill_the_gpu()

    with pytest.raises(out_of_memory.OutOfMemory) as caught, out_of_memory.explaining("working"):
        work()
    assert caught.value and taken[0]() is None
