from zerostream.cli import main

raise SystemExit(main())
