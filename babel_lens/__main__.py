"""So that `torchrun -m babel_lens` can start the command."""

from babel_lens.cli import main

main()
