"""Loaded at start-up by each Python process that a full test run starts, including Ray's workers.

Those processes spend most of their lives importing Ray and torch. At the default threshold, a fifth of that time goes
to garbage collections that free almost nothing.
"""

import gc

gc.set_threshold(1_000_000)  # more objects than both imports create
