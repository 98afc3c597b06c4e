from us130_app.cli import main

main()
