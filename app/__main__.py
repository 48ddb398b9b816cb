from rushlight import main

main()
