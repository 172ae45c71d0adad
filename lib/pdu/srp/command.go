package srp

import (
	"errors"
	"fmt"
)

// A Descriptor names a range of the initiator's memory.
type Descriptor struct {
	Addr     uint64
	Key, Len uint32
}

// DescriptorLength is the size of a Descriptor on the wire.
const DescriptorLength = 16

// Append appends the descriptor.
func (d Descriptor) Append(b []byte) []byte {
	return be.AppendUint32(be.AppendUint32(be.AppendUint64(b, d.Addr), d.Key), d.Len)
}

// Descriptors is a list as it is on the wire.
type Descriptors []byte

// Len counts the whole descriptors.
func (list Descriptors) Len() int { return len(list) / DescriptorLength }

// At decodes descriptor i.
func (list Descriptors) At(i int) Descriptor {
	b := list[i*DescriptorLength:][:DescriptorLength]
	return Descriptor{Addr: be.Uint64(b[0:]), Key: be.Uint32(b[8:]), Len: be.Uint32(b[12:])}
}

// Format says how a command describes a buffer.
type Format uint8

// The formats.
const (
	FormatNone Format = iota
	FormatDirect
	FormatIndirect
	// FormatImmediate is Linux's: the data-out is in the command.
	FormatImmediate
)

// A Buffer is a command's data-in or data-out.
type Buffer struct {
	Format Format
	// Length is the size of the data.
	Length uint32
	// Inline holds the descriptors in the command: the direct one, or the start
	// of an indirect table.
	Inline Descriptors
	// Table is where the whole of an indirect table lies.
	Table Descriptor
	// Data is immediate data.
	Data []byte
}

// Attribute is a task attribute.
type Attribute uint8

// The task attributes.
const (
	AttributeSimple      Attribute = 0
	AttributeHeadOfQueue Attribute = 1
	AttributeOrdered     Attribute = 2
)

// A Command starts a task. Of a longer CDB it holds the first 16 bytes.
type Command struct {
	Tag, LUN  uint64
	Attribute Attribute
	CDB       [16]byte
	Out, In   Buffer
}

const (
	commandLength  = 48
	indirectLength = DescriptorLength + 4
)

// Parse decodes b into c, whose slices then point into b. It does not allocate.
// immediateOffset is as agreed at login, and 0 if immediate data was not.
func (c *Command) Parse(b []byte, immediateOffset int) error {
	if err := need(b, commandLength, "a command"); err != nil {
		return err
	}
	c.Tag, c.LUN, c.Attribute, c.CDB = be.Uint64(b[8:]), be.Uint64(b[20:]), Attribute(b[29]&0x07), [16]byte(b[32:])
	cdbEnd := commandLength + int(b[31]&^3)
	if err := need(b, cdbEnd, "a command with a long CDB"); err != nil {
		return err
	}
	rest, err := c.Out.parse(b[cdbEnd:], Format(b[5]>>4), int(b[6]))
	if err != nil {
		return err
	}
	if rest, err = c.In.parse(rest, Format(b[5]&0x0f), int(b[7])); err != nil {
		return err
	}
	switch {
	case c.In.Format == FormatImmediate:
		return errors.New("srp: a command's data-in is immediate")
	case c.Out.Format != FormatImmediate:
	case immediateOffset == 0:
		return errors.New("srp: a command has immediate data, which the login did not agree")
	case immediateOffset < len(b)-len(rest):
		return errors.New("srp: a command's descriptors run into its immediate data")
	case int64(c.Out.Length) > int64(len(b)-immediateOffset):
		return fmt.Errorf("srp: a command of %d bytes has no room for %d of immediate data", len(b), c.Out.Length)
	default:
		c.Out.Data = b[immediateOffset:][:c.Out.Length]
	}
	return nil
}

func (buffer *Buffer) parse(b []byte, format Format, count int) (rest []byte, err error) {
	if format > FormatImmediate {
		return nil, fmt.Errorf("srp: unknown buffer format %d", format)
	}
	size := [...]int{FormatDirect: DescriptorLength, FormatIndirect: indirectLength + count*DescriptorLength, FormatImmediate: 4}[format]
	if err := need(b, size, "a buffer's description"); err != nil {
		return nil, err
	}
	*buffer = Buffer{Format: format}
	switch format {
	case FormatDirect:
		buffer.Inline = b[:size]
		buffer.Length = buffer.Inline.At(0).Len
	case FormatIndirect:
		buffer.Table, buffer.Length, buffer.Inline = Descriptors(b).At(0), be.Uint32(b[DescriptorLength:]), b[indirectLength:size]
		if buffer.Table.Len%DescriptorLength != 0 || buffer.Table.Len < uint32(len(buffer.Inline)) {
			return nil, fmt.Errorf("srp: an indirect table of %d bytes does not fit its %d descriptors in the command", buffer.Table.Len, count)
		}
	case FormatImmediate:
		buffer.Length = be.Uint32(b)
	}
	return b[size:], nil
}

// Append appends the command. An indirect buffer has at most 255 descriptors
// inline, and the descriptors must end by immediateOffset if there is such data.
func (c *Command) Append(b []byte, immediateOffset int) []byte {
	start := len(b)
	b, iu := begin(b, commandLength, TypeCommand, c.Tag)
	iu[5], iu[6], iu[7] = byte(c.Out.Format<<4|c.In.Format), c.Out.count(), c.In.count()
	be.PutUint64(iu[20:], c.LUN)
	iu[29] = byte(c.Attribute)
	copy(iu[32:], c.CDB[:])
	b = c.In.append(c.Out.append(b))
	if c.Out.Format == FormatImmediate {
		b, _ = grow(b, start+immediateOffset-len(b))
		b = append(b, c.Out.Data...)
	}
	return b
}

func (buffer *Buffer) count() byte {
	if buffer.Format != FormatIndirect {
		return 0
	}
	return byte(buffer.Inline.Len())
}

func (buffer *Buffer) append(b []byte) []byte {
	switch buffer.Format {
	case FormatIndirect:
		b = be.AppendUint32(buffer.Table.Append(b), buffer.Length)
	case FormatImmediate:
		b = be.AppendUint32(b, buffer.Length)
	}
	return append(b, buffer.Inline...)
}
