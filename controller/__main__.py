from controller.commands import main

main()
