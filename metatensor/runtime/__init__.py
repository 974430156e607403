"""Python's own machinery, as a trace needs it: frames and whose code they run, patches, bytecode and interrupts."""
