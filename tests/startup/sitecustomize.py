"""Python runs this at the start of every process that a test starts. conftest.py puts its folder on the path."""

import gc

# Most of those processes do little but import, which makes objects that all stay. By default, the garbage collector
# walks them again and again, for a tenth of the time.
gc.set_threshold(100_000)
