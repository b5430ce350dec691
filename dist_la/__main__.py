from dist_la.cli import main

if __name__ == "__main__":
    main()
