"""The paper's transfer tasks, as `cmtmae transfer` runs them."""
