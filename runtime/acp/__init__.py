"""The Agent Client Protocol, through which editors drive a Harness."""
