"""Run the command line as `python -m bayesctr`."""

from bayesctr.cli import main

if __name__ == "__main__":
    main()
