"""An estimate of when each instruction would run on the chip.

Dynamic loops and branches cut a program into basic blocks. Engines overlap within a block but not
across its ends, so each block is scheduled once, however often it runs.
"""
