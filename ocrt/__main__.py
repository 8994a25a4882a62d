from ocrt.cli import main

main()
