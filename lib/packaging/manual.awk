# Tidies go-md2man's roff, so that mandoc -Tlint has nothing to say. The variable date is the page's.

function emit(line) {
	print line
	previous = line
}

# A break at a space changes nothing in filled text, unless the next line would look like a request.
# The tag of a .TP is one input line, so with is_tag each line but the last ends in the continuation \c.
function fold(line, is_tag,    at, cut) {
	while (length(line) > 78) {
		cut = 0
		for (at = 2; at < length(line) && (at <= 78 || !cut); at++)
			if (substr(line, at - 1, 3) ~ /^[^\\ ] [^ ]$/) cut = at
		if (!cut) break
		emit(substr(line, 1, cut - 1) (is_tag ? " \\c" : substr(line, cut - 1, 1) ~ /[.?!]/ ? "\\&" : ""))
		line = substr(line, cut + 1)
		if (line ~ /^[.']/) line = "\\&" line
	}
	emit(line)
}

# go-md2man lets a long cell wrap only if it has no markup.
function wrap_cells(    cells, count, i, bare) {
	count = split($0, cells, "\t")
	$0 = ""
	for (i = 1; i <= count; i++) {
		bare = cells[i]
		gsub(/\\f./, "", bare)
		$0 = $0 (i > 1 ? "\t" : "") (length(bare) > 18 && bare ~ / / ? "T{\n\\&" cells[i] "\nT}" : cells[i])
	}
}

# No hyphenation, since the hyphen would look like part of a key's name. Without it, justified lines have wide gaps.
# groff's macros reset both, to HY and AD.
/^\.TH / { $2 = toupper($2); sub(/""/, date); emit($0); emit(".nr HY 0\n.nh\n.ds AD l\n.ad l"); next }
/^\.(EX|TS)$/ { verbatim = 1 }
/^\.(EE|TE)$/ { verbatim = 0 }
/^\.TS$/, /^\.TE$/ { if (/\t/) wrap_cells() }
# Of two columns, the second takes the rest of the line. tbl would wrap it at a third of that.
verbatim && /^l l \.?$/ { sub(/l l/, "l lx") }
verbatim {
	if (previous == "" && $0 ~ /^\.(EX|TS)$/) emit(".PP")
	emit($0)
	next
}
{ sub(/[ \t]+$/, "") }
# A blank line stands for a paragraph only where no request that starts one follows.
/^$/ { if (previous !~ /^\.(SH|SS|PP)/) previous = ""; next }
/^\.PP$/ && previous ~ /^\.(SH|SS|PP)/ { next }
/^[.']/ { emit($0); next }
previous == ".TP" { fold($0, 1); next }
{
	if (previous == "") emit(".sp")
	fold($0, 0)
}
