from misstep.probe.server import main

main()
