import atexit
import gc

# A command's time is mostly imports, whose objects all live on. Collecting garbage among them finds none.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

from launcher.cli import main  # noqa: E402

main(prog_name="python -m launcher")
