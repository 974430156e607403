"""What can be read off a program: for which sizes it works, and what it costs."""
