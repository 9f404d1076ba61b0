from mlxq.cli.app import main

main()
