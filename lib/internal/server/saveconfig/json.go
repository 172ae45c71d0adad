package saveconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// A saveconfig.json takes about 3 KiB and 100 values for a disk, and is 8 levels deep.
const (
	maxFileSize = 16 << 20
	maxValues   = 500_000
	maxDepth    = 32
	// maxItems lets a list hold every LUN, and bounds the time for comparing items.
	maxItems = MaxLUN + 1
	// maxTPGs leaves relative port numbers for as many again in a reload.
	maxTPGs = 4096
)

// A jsonType is worded for messages.
type jsonType string

const (
	jsonNull   jsonType = "null"
	jsonBool   jsonType = "a boolean"
	jsonNumber jsonType = "a number"
	jsonString jsonType = "a string"
	jsonList   jsonType = "a list"
	jsonObject jsonType = "an object"
)

// A value keeps what decoding into a struct would lose: repeated keys, their
// order, and items of the wrong type.
type value struct {
	kind     jsonType
	key      string // if its parent is an object
	text     string // of a boolean, number or string
	children []*value
}

func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, withoutPath(err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("is larger than %d MiB, the limit for a configuration", maxFileSize>>20)
	}
	return data, withoutPath(err)
}

// toUTF8 knows UTF-16 by its mark or, since JSON starts with ASCII, by a zero byte.
func toUTF8(data []byte) ([]byte, error) {
	if len(data) >= 2 {
		switch mark := string(data[:2]); {
		case mark == "\xff\xfe" || data[0] != 0 && data[1] == 0:
			return unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewDecoder().Bytes(data)
		case mark == "\xfe\xff" || data[0] == 0 && data[1] != 0:
			return unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewDecoder().Bytes(data)
		}
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	// The JSON decoder would replace a bad byte, and so alter a path.
	for offset := 0; offset < len(data); {
		r, size := utf8.DecodeRune(data[offset:])
		if r == utf8.RuneError && size == 1 {
			return nil, errorAt(data, offset, fmt.Errorf("byte %#x is not UTF-8; save the file as UTF-8", data[offset]))
		}
		offset += size
	}
	return data, nil
}

func parseJSON(data []byte) (*value, error) {
	data, err := toUTF8(data)
	if err != nil {
		return nil, err
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return nil, errors.New("is empty; want a JSON object as targetcli saves it")
	}
	// Unlike a Decoder, Unmarshal gives exact offsets and refuses trailing text.
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage))); ok {
		return nil, errorAt(data, int(syntax.Offset)-1, syntax)
	}
	p := parser{decoder: json.NewDecoder(bytes.NewReader(data))}
	p.decoder.UseNumber()
	root, err := p.value(1)
	if err != nil {
		return nil, errorAt(data, int(p.decoder.InputOffset())-1, err)
	}
	return root, nil
}

func errorAt(data []byte, offset int, err error) error {
	before := data[:max(offset, 0)]
	line := bytes.Count(before, []byte("\n")) + 1
	column := utf8.RuneCount(before[bytes.LastIndexByte(before, '\n')+1:]) + 1
	return fmt.Errorf("line %d, column %d: %w", line, column, err)
}

type parser struct {
	decoder *json.Decoder
	values  int
}

func (p *parser) value(depth int) (*value, error) {
	token, err := p.decoder.Token()
	if err != nil {
		return nil, err
	}
	if p.values++; p.values > maxValues {
		return nil, fmt.Errorf("more than %d values, the limit for a configuration", maxValues)
	}
	switch token := token.(type) {
	case json.Delim:
		if depth > maxDepth {
			return nil, fmt.Errorf("nested more than %d deep, the limit for a configuration", maxDepth)
		}
		if token == '{' {
			return p.container(jsonObject, depth)
		}
		return p.container(jsonList, depth)
	case string:
		return &value{kind: jsonString, text: token}, nil
	case json.Number:
		return &value{kind: jsonNumber, text: token.String()}, nil
	case bool:
		return &value{kind: jsonBool, text: fmt.Sprint(token)}, nil
	}
	return &value{kind: jsonNull}, nil
}

func (p *parser) container(kind jsonType, depth int) (*value, error) {
	v := &value{kind: kind}
	for p.decoder.More() {
		if len(v.children) == maxItems {
			return nil, fmt.Errorf("%s has more than %d items, the limit for a configuration", kind, maxItems)
		}
		var key string
		if kind == jsonObject {
			token, err := p.decoder.Token()
			if err != nil {
				return nil, err
			}
			key, _ = token.(string)
		}
		child, err := p.value(depth + 1)
		if err != nil {
			return nil, err
		}
		child.key = key
		v.children = append(v.children, child)
	}
	_, err := p.decoder.Token() // the closing bracket
	return v, err
}
