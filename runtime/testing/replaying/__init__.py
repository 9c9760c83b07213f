"""Runs stored logs again, against today's code.

A log is cut into steps (`steps.py`), and each is asked one question: from the state that the log
gives, does today's code decide what was decided then? A real session is loaded from the log up to
the step (`past.py`, `stand_ins.py`), takes the logged reply, answers and results (`stage.py`), and
what it logs is compared with what was logged (`facts.py`).

Whatever else is in a log, such as a steer, an interrupt, a compaction, a rewind or a crash, is only
part of the state that a later step starts from. So nothing has to be timed, and one divergence
causes no others. While the steps agree and nothing comes between them, one session plays them all.
"""
