"""The cluster engine: stock verl, with the removal put in through its extension points."""
