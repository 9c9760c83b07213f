"""How commands are started: the launcher Protocol, and a sandbox that meets it."""

from callboard.tools.launching import Launch, Launcher

__all__ = ["Launch", "Launcher"]
