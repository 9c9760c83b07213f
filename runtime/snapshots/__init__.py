"""Records what each call of a session changes in its work folder, and undoes that.

A *step* is a call that may change files, or a rewind of files. The store's journal has the state
of each changed path before and after each step, and its git repository has the bytes. So a path
whose states do not join up, from step to step and then to the present, has been changed by
somebody else.

`watcher.py` runs as a process of its own, once for each command, and must start quickly. It and
the modules that it imports use only a little of the standard library.
"""
