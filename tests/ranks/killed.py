import os
import signal


def case_rank_1_dies_before_a_step(w):
    param = w.d.parameter([1] * 1000)
    optimizer = w.d.optimizer([param], "Distributed")
    if w.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    param.sum().backward()
    optimizer.step()
