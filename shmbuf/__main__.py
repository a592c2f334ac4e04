from shmbuf.cli import main

main()
