"""What a study is: its settings, its file and its folder."""
