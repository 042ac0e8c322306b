from victim_server.cli import main

main()
