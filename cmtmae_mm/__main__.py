from cmtmae_mm.cli import main

raise SystemExit(main())
