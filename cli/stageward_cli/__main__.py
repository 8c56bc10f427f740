from stageward_cli.main import main

main()
