from caft_experiments.cli import main

main()
