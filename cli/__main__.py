from fedsieve.cli.main import main

main()
