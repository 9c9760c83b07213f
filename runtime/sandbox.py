"""How commands are started: the launcher Protocol, and a sandbox that meets it."""

from callboard.process.bubblewrap import Bubblewrap
from callboard.process.launchers import Launch, Launcher, Mount, NoSandbox

__all__ = ["Bubblewrap", "Launch", "Launcher", "Mount", "NoSandbox"]
