"""What rank 0 sends, and when."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from mlm_pretrain.config.train import DeviceSettings
from mlm_pretrain.distributed.control_channel import ControlChannel
from mlm_pretrain.distributed.learners import Leader, RankGroups, RankLearner, RankSlice
from mlm_pretrain.training.step import LearnerSettings
from tests.models.samples import make_learner, make_records, save_peer


def test_a_step_neither_waits_for_its_message_nor_is_announced_behind_the_next_ones_data(tmp_path, monkeypatch):
    sent, may_send = [], threading.Event()

    def exchange(self, messages):
        assert may_send.wait(20)
        sent.append(messages[1])

    monkeypatch.setattr(ControlChannel, "_exchange", exchange)
    monkeypatch.setattr(RankLearner, "step", lambda *_: None)
    monkeypatch.setattr(dist, "get_world_size", lambda group=None: 2)
    for name in ("new_group", "broadcast_object_list", "all_gather_object"):
        monkeypatch.setattr(dist, name, lambda *_, **__: None)
    save_peer(tmp_path)
    alone, records = make_learner(tmp_path), make_records([9, 9])
    channel = ControlChannel(timedelta(minutes=1), threading.Event(), lambda: False)
    may_send.set()
    settings = LearnerSettings(alone.optimizing, DeviceSettings())
    leader = Leader(alone.objective, settings, RankGroups(torch.device("cpu"), None, channel))

    may_send.clear()
    sent.clear()
    first, second = leader.prepare(records, 0), leader.prepare(records, 2)
    leader.step(first, 0.1)
    leader.prepare(records, 4)
    leader.step(second, 0.2)
    leader.prepare(records, 6)
    assert sent == []

    may_send.set()
    leader.load_state_tensors({})  # It goes back, so the steps that were loaded ahead are never taken.
    leader.prepare(records, 0)
    channel.send_to_all("end")
    told = [message.position if isinstance(message, RankSlice) else getattr(message, "lr", None) for message in sent]
    assert told == [0, 0.1, 2, 0.2, 4, None, 0, None]
