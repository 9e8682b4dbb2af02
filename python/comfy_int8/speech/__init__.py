"""What any speech model needs around it: sentences, scripts, clips and subtitles."""
