"""Runs the command line as `python -m cutline`."""

from cutline.cli.app import main

main()
