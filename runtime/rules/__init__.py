"""Allow, ask and deny rules: how they are written, how they add up, and what they say of a call."""
