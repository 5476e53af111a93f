from tailstop_cli.main import main

main(prog_name="tailstop")
