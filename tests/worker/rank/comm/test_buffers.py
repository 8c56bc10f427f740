import torch

from stageward_worker.rank.comm.messages import Buffer, Message

CPU = torch.device("cpu")


def pack(buffer, value):
    buffer.pack(Message.of((torch.full((3,), value),), CPU))
    return buffer.frame.data_ptr()


def test_a_buffer_keeps_its_memory_unless_a_view_of_the_last_message_lives_on():
    outgrown = []
    buffer = Buffer(CPU, outgrown)
    first = pack(buffer, 1.0)
    buffer.release()
    assert pack(buffer, 2.0) == first

    kept = buffer.views[0].detach()[1:]
    buffer.release()
    second = pack(buffer, 3.0)
    assert (kept.tolist(), buffer.views[0].tolist()) == ([2, 2], [3, 3, 3])
    assert outgrown[-1].data_ptr() == first
    assert pack(buffer, 4.0) == second
