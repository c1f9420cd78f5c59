"""What a published model says about itself: its name, licence and origin."""
