from jitnn.cli import main

main()
