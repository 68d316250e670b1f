from evowire.cli import main

main()
