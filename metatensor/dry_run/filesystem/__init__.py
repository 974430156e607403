"""The script's private copy of the files, which it can change and read back.

In namespaces, the kernel keeps that copy (`mirrored.py`). Under a guard that can only refuse writes, Python's file
functions are redirected to one (`redirected.py`).
"""
