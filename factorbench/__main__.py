from factorbench.cli import main

main()
