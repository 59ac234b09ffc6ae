from raymerge.cli import main

main()
