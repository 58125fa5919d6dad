"""Device memory that several processes use, however it was handed over.

A tensor's bytes lie in its process's heap, which cannot be mapped elsewhere, and moving them would
break addresses that the program has kept. But only tasks can reach device memory. So each process
keeps its own bytes, and its `mirrors` bring them up to date before a task and pass on what it
wrote. They meet in `segments` of a nameless file, which `handles` name.
"""
