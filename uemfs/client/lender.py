"""What a 0.1.0 `uem mount` runs for `export` and `stage`. It may still run after an upgrade."""

from uemfs.export.caller.process import main

if __name__ == "__main__":
    main()
