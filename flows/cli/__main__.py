from gatewright.flows.cli import main

main()
