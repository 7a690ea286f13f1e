from isoserve.cli import main

raise SystemExit(main())
