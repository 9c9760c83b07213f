"""`crash_test`: kills a host at each point of a user's scenario, and checks what comes of it."""
