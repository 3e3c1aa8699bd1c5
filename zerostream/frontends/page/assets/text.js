const output = plainText(part("reply"));
