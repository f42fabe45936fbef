from spar.controller.cli.main import main

main()
